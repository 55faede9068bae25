function [w, elg, plg] = hecgd(w, C, D, be, W, opt)
%HECGD Minimise errfun(w, D, be) subject to w'*C*w = 1 and w'*C*W = 0.
%   elg(k) is the cost at the point plg(:, k). The first point is the start,
%   made admissible. docs/reference.md lists the fields of opt.
%
%   Reconstructed from Vollgraf and Obermayer's usage page. Not their code.
%   SPDX-License-Identifier: BSD-3-Clause

N = numel(w);
if nargin < 5 || isempty(W), W = zeros(N, 0); end
if nargin < 6 || isempty(opt), opt = struct(); end
opt = with_defaults(opt);
span = 2 * pi;
if opt.symmetry, span = pi; end

w = w(:);
CW = full(C * W);
if ~isempty(W), w = w - W * (pinv(W' * CW) * (CW' * w)); end
normals = orthonormal(unit_columns(CW));
free = true(N, 1);
w = project(w, normals, free);
w = w / sqrt(w' * C * w);
cost = @(v) finite_cost(v, D, be, opt.errfun);
[E, G] = cost(w);
if isinf(E), error('hecgd:start', 'errfun is not finite at the start'); end
elg = E;
plg = w;

for it = 1:opt.Nit
    Q = orthonormal(bsxfun(@times, [normals, unit_columns(C * w)], free));
    g = project(G, Q, free);
    if size(Q, 2) >= nnz(free) || ~any(g), break; end

    % Polak-Ribiere, with the old vectors moved to the new tangent space.
    restart = it == 1 || (opt.Nit_restart > 0 && mod(it - 1, opt.Nit_restart) == 0);
    if ~restart
        beta = g' * (g - project(g_old, Q, free)) / (g_old' * g_old);
        d = max(beta, 0) * project(d, Q, free) - g;
    end
    if restart || d' * g >= 0, d = -g; end
    g_old = g;

    if ~(d' * C * d > 0), break; end
    len = sqrt(d' * C * d);
    u = d / len;
    along = @(a) on_ellipse(a, w, u, cost);
    a = line_search(along, E, G' * u, span, opt.Nit_inner);
    d = len * (cos(a) * u - sin(a) * w);
    w = cos(a) * w + sin(a) * u;

    if opt.reduction, [w, free] = reduce(w, C, normals, free, opt.tol(3), cost); end
    w = w / sqrt(w' * C * w);
    [E, G] = cost(w);
    if E - elg(end) <= 1e-12 * (abs(E) + abs(w)' * abs(G)), E = min(E, elg(end)); end  % Rounding.

    settled = max(abs(w - plg(:, end))) < opt.tol(1) && abs(E - elg(end)) < opt.tol(2);
    elg(end + 1) = E; %#ok<AGROW>
    plg(:, end + 1) = w; %#ok<AGROW>
    if opt.verbose, fprintf('%5d  cost %.10g  non-zeros %d\n', it, E, nnz(w)); end
    if settled, break; end
end
end


function opt = with_defaults(given)
opt = struct('Nit', 100, 'Nit_inner', 500, 'Nit_restart', 0, 'reduction', false, ...
    'tol', [1e-4 1e-4 1e-3], 'verbose', true, 'symmetry', true, 'errfun', @errsokm);
names = fieldnames(given);
for k = 1:numel(names)
    if ~isfield(opt, names{k}), error('hecgd:opt', 'opt has no field %s', names{k}); end
    opt.(names{k}) = given.(names{k});
end
end


function A = unit_columns(A)
A = bsxfun(@rdivide, A, max(sqrt(sum(A .^ 2, 1)), realmin));
end


function Q = orthonormal(A)
% Gram-Schmidt on columns no longer than one. Dependent columns are left out.
Q = zeros(size(A, 1), 0);
for k = 1:size(A, 2)
    v = project(A(:, k), Q, true);
    if norm(v) > 1e-12, Q(:, end + 1) = v / norm(v); end %#ok<AGROW>
end
end


function v = project(v, Q, free)
% Twice, because a vector close to the span of Q cancels in the first round.
v = v .* free;
v = v - Q * (Q' * v);
v = v - Q * (Q' * v);
end


function [w, free] = reduce(w, C, normals, free, threshold, cost)
% Drop the small weights for good, unless no admissible point with a finite cost would remain.
keep = free & abs(w) >= threshold;
if isequal(keep, free), return; end
v = project(w, orthonormal(bsxfun(@times, normals, keep)), keep);
if v' * C * v > 1e-12 && isfinite(cost(v / sqrt(v' * C * v)))
    w = v;
    free = keep;
end
end


function [E, G] = finite_cost(w, D, be, errfun)
% Outside the cost's domain a step is too long. There, log and sqrt give complex numbers.
[E, G] = errfun(w, D, be);
if ~(isreal(E) && isreal(G) && isfinite(E) && all(isfinite(G)))
    E = Inf;
    G = zeros(size(w));
end
end


function [E, slope] = on_ellipse(a, w, u, cost)
[E, G] = cost(cos(a) * w + sin(a) * u);
slope = G' * (cos(a) * u - sin(a) * w);
end


function best = line_search(along, lowest, slope, span, budget)
% Descend from angle 0, then from each of seven other angles that is clearly lower.
[best, lowest, budget] = descend(along, 0, lowest, slope, span / 8, budget);
for a = [1 -1 2 -2 3 -3 4] * span / 8
    if budget < 1, break; end
    [E, slope] = along(a);
    budget = budget - 1;
    if E < lowest - 1e-10 * abs(lowest)
        [best, lowest, budget] = descend(along, a, E, slope, span / 8, budget);
    end
end
end


function [a, E, budget] = descend(along, a, E, slope, reach, budget)
% Step downhill until a minimum lies between a and b, then close in by secants.
% Stopping just short of a kink keeps the sign of that weight clear of rounding.
flat = 1e-3 * abs(slope);
b = Inf;
slope_b = 0;
while budget > 0 && abs(slope) > flat && abs(b - a) > 1e-4 * abs(a) + 1e-15
    if isinf(b)
        t = a - sign(slope) * reach;
        reach = 2 * reach;
    elseif slope * slope_b < 0
        t = a + (b - a) * min(max(slope / (slope - slope_b), 0.1), 0.9);
    else
        t = a + (b - a) / 4;
    end
    [E_t, slope_t] = along(t);
    budget = budget - 1;
    if E_t >= E
        b = t;
        slope_b = slope_t;
    else
        if slope * slope_t < 0
            b = a;
            slope_b = slope;
        end
        a = t;
        E = E_t;
        slope = slope_t;
    end
end
end
