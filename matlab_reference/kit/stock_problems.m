function problems = stock_problems()
%STOCK_PROBLEMS The problems that every recording holds, as a struct array.
%   The fields are name, w, C, D, be, W and opt.

noise();
N = 20;
A = noise(N, N);
C = A' * A / N + eye(N) / 4;
B = noise(N, N);
S = (B + B') / 2;
W = noise(N, 3);

K = gaussian(noise(30, 4), 8);
A = centred(K);
rank4 = noise(N, 4);
t = linspace(0, 2 * pi, 40)';
Ks = gaussian([sin(t) + cos(3 * t) .^ 2, cos(3 * t)], 0.5);
slowness = diff(Ks)' * diff(Ks) / 39 + 1e-4 * eye(40);
hidden = noise(16, 1);
Kx = gaussian([hidden, noise(16, 1)], 2);
Ky = gaussian([hidden .^ 2, noise(16, 1)], 2);
M = centred(Kx)' * centred(Ky) / 15;

% Name, C, D, a useful be, and a W.
pencils = {
    'symmetric', C, S, 0.3, W
    'asymmetric', C, B, 0.3, W
    'semidefinite', rank4 * rank4', -(rank4 * rank4') ^ 2, 1, W(:, 1)
    'page_pca', K, -K * K', 0.3, noise(30, 2)
    'centred_pca', K, -A' * A, 0.05, noise(30, 2)
    'sfa', covariance(Ks) + 1e-6 * eye(40), slowness, 1e-3, noise(40, 1)
    'cca', blkdiag(shrunk(Kx), shrunk(Ky)), -[zeros(16), M; M', zeros(16)], 0.01, noise(32, 2)};
problems = [];
for k = 1:size(pencils, 1)
    [name, Ck, Dk, be, Wk] = pencils{k, :};
    problems = [problems
        problem([name '_dense'], Ck, Dk, 0, [])
        problem([name '_sparse'], Ck, Dk, be, [])
        problem([name '_sparse_W'], Ck, Dk, be, Wk)
        problem([name '_reduction_W'], Ck, Dk, be, Wk, 'reduction', true)]; %#ok<AGROW>
end

b = noise(N, 1) * ones(1, N) / N;
problems = [problems
    problem('wide_W', C, S, 0.3, noise(N, N - 3))
    problem('widest_W', C, S, 0.3, noise(N, N - 1))
    problem('dependent_W', C, S, 0, [W, W(:, 1) + W(:, 2)])
    problem('Nit_5', C, S, 0, W, 'Nit', 5)
    problem('Nit_inner_3', C, S, 0, [], 'Nit_inner', 3)
    problem('Nit_inner_12', C, S, 0.3, W, 'Nit_inner', 12)
    problem('Nit_restart_1', C, S, 0, [], 'Nit_restart', 1)
    problem('Nit_restart_3', C, S, 0, W, 'Nit_restart', 3)
    problem('Nit_restart_4', K, -K * K', 0.3, [], 'Nit_restart', 4)
    problem('tol_of_w', C, S, 0, [], 'tol', [1e-2 1 1e-3])
    problem('tol_of_cost', C, S, 0, [], 'tol', [1 1e-2 1e-3])
    problem('tol_zero', C, S, 0, [], 'tol', [0 0 0], 'Nit', 12)
    problem('reduction', K, -K * K', 0.3, [], 'reduction', true)
    problem('reduction_early', C, S, 0.1, W, 'reduction', true, 'tol', [1e-4 1e-4 0.05])
    problem('reduction_refused', C, S, 0, W, 'reduction', true, 'tol', [1e-4 1e-4 10])
    problem('verbose', C, S, 0, [], 'verbose', true, 'Nit', 3)
    problem('whole_ellipse', C, S, 0.3, [], 'symmetry', false)
    problem('linear', C, b, 0, [], 'errfun', @cost_linear, 'symmetry', false)
    problem('linear_W', C, b, 0, W, 'errfun', @cost_linear, 'symmetry', false)
    problem('ripple_half', C, S, 3, [], 'errfun', @cost_ripple)
    problem('ripple_half_W', C, S, 3, W, 'errfun', @cost_ripple)
    problem('ripple_whole', C, S, 3, [], 'errfun', @cost_ripple, 'symmetry', false)
    problem('barrier', C, abs(b), 0, [], 'errfun', @cost_barrier, 'symmetry', false)];
problems(end).w = abs(problems(end).w);
end


function p = problem(name, C, D, be, W, varargin)
opt = struct('verbose', false);
for k = 1:2:numel(varargin), opt.(varargin{k}) = varargin{k + 1}; end
p = struct('name', name, 'w', noise(size(C, 1), 1), 'C', C, 'D', D, 'be', be, 'W', W, 'opt', opt);
end


function [E, G] = cost_linear(w, D, ~)
G = sum(D, 2);
E = G' * w;
end


function [E, G] = cost_ripple(w, D, be)
% Even, with several minima on each ellipse.
E = w' * D * w + be * cos(2 * sum(w));
G = (D + D') * w - 2 * be * sin(2 * sum(w));
end


function [E, G] = cost_barrier(w, D, ~)
% Complex outside the positive orthant.
p = sum(D, 2);
E = -p' * log(w);
G = -p ./ w;
end


function X = noise(rows, columns)
% Park and Miller's generator, so that MATLAB and Octave draw the same numbers.
persistent state
if nargin == 0, state = 2006; return; end
X = zeros(rows, columns);
for k = 1:numel(X)
    state = mod(16807 * state, 2147483647);
    X(k) = sqrt(2) * erfinv(2 * state / 2147483647 - 1);
end
end


function K = gaussian(X, width)
squares = sum(X .^ 2, 2);
K = exp((2 * (X * X') - bsxfun(@plus, squares, squares')) / width);
end


function A = centred(K)
A = bsxfun(@minus, K, mean(K, 1));
end


function C = covariance(K)
C = centred(K)' * centred(K) / size(K, 1);
end


function C = shrunk(K)
C = 0.9 * covariance(K) + 0.1 * K + 1e-8 * eye(size(K));
end
