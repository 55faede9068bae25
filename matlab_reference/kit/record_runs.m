function record_runs(code, out, own, stock)
%RECORD_RUNS Run the hecgd.m and errsokm.m in one folder, and save the runs in another.
%   record_runs(code, out) records the stock problems.
%   record_runs(code, out, own) also records each .mat file in the folder own. Such a file
%   holds w, C, D and be, and may hold W and opt. opt.errfun may be the name of a function,
%   which may be in that folder too.
%   record_runs(code, out, own, false) leaves out the stock problems.
%
%   compare_runs.py judges the result. docs/parity.md describes the files.

sources = {fullfile(code, 'hecgd.m'), fullfile(code, 'errsokm.m')};
if ~all(cellfun(@isfile, sources))
    error('record_runs:code', 'code must be a folder with hecgd.m and errsokm.m: %s', code);
end
kit = fileparts(mfilename('fullpath'));
programs = {'MATLAB', 'Octave'};
header = struct('format_version', 1, ...
    'program', programs{1 + (exist('OCTAVE_VERSION', 'builtin') > 0)}, ...
    'program_version', version(), 'source_hash', checksum(sources), ...
    'kit_hash', checksum({fullfile(kit, 'record_runs.m'), fullfile(kit, 'stock_problems.m')}));
problems = [];
if nargin < 4 || stock, problems = stock_problems(); end
search_path = path();
restore = onCleanup(@() path(search_path));
if nargin > 2
    problems = [problems; own_problems(own)];
    addpath(own);
end

if ~isfolder(out), mkdir(out); end
runs = record_in(code, problems, header);
for k = 1:numel(runs)
    record = runs{k};
    save(fullfile(out, [record.name '.mat']), '-v7', '-struct', 'record');
end
fprintf('Recorded %d runs in %s\n', numel(runs), out);
end


function runs = record_in(code, problems, header)
addpath(code);
clear('hecgd', 'errsokm');
if checksum({which('hecgd'), which('errsokm')}) ~= header.source_hash
    error('record_runs:code', '%s hides the files in code: change folder', which('hecgd'));
end
runs = arrayfun(@(p) {record_one(p, header)}, problems);
end


function r = record_one(p, r)
r.name = p.name;
r.w0 = p.w(:);
r.C = p.C;
r.D = p.D;
r.be = p.be;
r.W = p.W;
r.opt = p.opt;
r.failure = '';
if isfield(p.opt, 'errfun')
    if ~isa(p.opt.errfun, 'function_handle'), p.opt.errfun = str2func(char(p.opt.errfun)); end
    r.opt.errfun = func2str(p.opt.errfun);  % A handle cannot be saved.
end
try
    [r.w, r.elg, r.plg] = hecgd(r.w0, p.C, p.D, p.be, p.W, p.opt);
    [r.twin_elg, r.twin_plg] = twin(p, r);
    r.errsokm_w = [r.w0, r.w(:), r.w0 .* (r.w0 >= median(r.w0))];
    % A user's cost may take a D and be that errsokm cannot. Then errsokm is tried on C and 1.
    [D, be] = deal(p.D, p.be);
    if ~(isequal(size(D), size(p.C)) && isscalar(be) && be >= 0), [D, be] = deal(p.C, 1); end
    for k = 1:3
        [r.errsokm_E(k), r.errsokm_G(:, k)] = errsokm(r.errsokm_w(:, k), D, be);
    end
catch failure
    r.failure = failure.message;
end
end


function [twin_elg, twin_plg] = twin(p, r)
% Of six runs from starts moved by a few ulps, return the one that strays furthest.
% A single one can be lucky, and hide how much the iteration amplifies rounding.
furthest = -1;
for k = [1 2 4 5 7 8]
    start = r.w0 .* (1 + eps * (mod(k * (1:numel(r.w0))', 9) - 4));
    [w, elg, plg] = hecgd(start, p.C, p.D, p.be, p.W, p.opt);
    if ~(norm(w - r.w) <= furthest)
        [furthest, twin_elg, twin_plg] = deal(norm(w - r.w), elg, plg);
    end
end
end


function problems = own_problems(folder)
problems = [];
listing = what(folder);
if isempty(listing) || isempty(listing(1).mat)
    error('record_runs:own', 'own must be a folder with .mat files: %s', folder);
end
for file = listing(1).mat(:)'
    given = load(fullfile(folder, file{1}));
    if ~all(isfield(given, {'w', 'C', 'D', 'be'}))
        error('record_runs:own', '%s must hold w, C, D and be', file{1});
    end
    if ~isfield(given, 'W'), given.W = []; end
    if ~isfield(given, 'opt') || isempty(given.opt), given.opt = struct('verbose', false); end
    problems = [problems; struct('name', ['own_' file{1}(1:end - 4)], 'w', double(given.w), ...
        'C', double(given.C), 'D', double(given.D), 'be', double(given.be), ...
        'W', double(given.W), 'opt', given.opt)]; %#ok<AGROW>
end
end


function h = checksum(files)
% MATLAB and Octave share no hash function. Carriage returns are left out, as git may add them.
h = 0;
for file = files
    id = fopen(file{1}, 'r');
    bytes = fread(id, Inf, 'uint8')';
    fclose(id);
    for byte = bytes(bytes ~= 13), h = mod(257 * h + byte, 2 ^ 44 - 17); end
end
end
