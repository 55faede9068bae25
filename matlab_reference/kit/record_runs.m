function record_runs(code, out, own, stock)
%RECORD_RUNS Run the hecgd.m and errsokm.m in one folder, and save the runs in another.
%   record_runs(code, out) records the stock problems.
%   record_runs(code, out, own) also records each .mat file in the folder own. Such a file
%   holds w, C, D and be, and may hold W and opt. opt.errfun may be the name of a function,
%   which may be in that folder too.
%   record_runs(code, out, own, false) leaves out the stock problems.
%
%   compare_runs.py judges the result. docs/parity.md describes the files.

% In MATLAB, a name in double quotes is a string, and fullfile would return another.
code = char(code);
out = char(out);
sources = {fullfile(code, 'hecgd.m'), fullfile(code, 'errsokm.m')};
if ~all(cellfun(@isfile, sources))
    error('record_runs:code', 'code must be a folder with hecgd.m and errsokm.m: %s', code);
end
kit = fileparts(mfilename('fullpath'));
programs = {'MATLAB', 'Octave'};
header = struct('format_version', 2, ...
    'program', programs{1 + (exist('OCTAVE_VERSION', 'builtin') > 0)}, ...
    'program_version', version(), 'source_hash', checksum(sources), ...
    'kit_hash', checksum({fullfile(kit, 'record_runs.m'), fullfile(kit, 'stock_problems.m')}));
problems = {};
if nargin < 4 || stock, problems = num2cell(stock_problems()); end
search_path = path();
restore = onCleanup(@() path(search_path));
if nargin > 2
    own = char(own);
    problems = [problems(:); own_files(own)];
    addpath(own);
end

if ~isfolder(out), mkdir(out); end
runs = record_in(code, problems, header);
for k = 1:numel(runs)
    record = runs{k};
    file = fullfile(out, [record.name '.mat']);
    try
        save(file, '-v7', '-struct', 'record');
    catch failure  % As when D holds a function handle.
        record = failed(header, record.name, ['it cannot be saved: ' failure.message]);
        save(file, '-v7', '-struct', 'record');
    end
    if ~isempty(record.failure), fprintf('%s failed: %s\n', record.name, record.failure); end
end
fprintf('Recorded %d runs in %s\n', numel(runs), out);
end


function runs = record_in(code, problems, header)
addpath(code);
clear('hecgd', 'errsokm');
if checksum({which('hecgd'), which('errsokm')}) ~= header.source_hash
    error('record_runs:code', '%s hides the files in code: change folder', which('hecgd'));
end
runs = cellfun(@(p) {record_one(p, header)}, problems);
end


function r = record_one(p, header)
% p is a problem, or the file that holds one. Whatever goes wrong, the others are still recorded.
if ischar(p)
    [~, stem] = fileparts(p);
    name = ['own_' stem];
else
    name = p.name;
end
try
    if ischar(p), p = own_problem(p); end
    r = run_of(p, failed(header, name, ''));
catch failure
    r = failed(header, name, failure.message);
end
end


function r = failed(r, name, message)
r.name = name;
r.failure = message;
end


function r = run_of(p, r)
[r.w0, r.C, r.D, r.be, r.W, r.opt] = deal(p.w(:), p.C, p.D, p.be, p.W, p.opt);
if isfield(p.opt, 'errfun')
    if ~isa(p.opt.errfun, 'function_handle'), p.opt.errfun = str2func(char(p.opt.errfun)); end
    r.opt.errfun = func2str(p.opt.errfun);  % A handle cannot be saved.
end
[r.w, r.elg, r.plg] = hecgd(r.w0, p.C, p.D, p.be, p.W, p.opt);
[r.twin_elg, r.twin_plg] = twin(p, r);
r.errsokm_w = [r.w0, r.w(:), r.w0 .* (r.w0 >= median(r.w0))];
% A user's cost may take a D and be that errsokm cannot. Then errsokm is tried on C and 1.
[D, be] = deal(p.D, p.be);
fits = isnumeric(D) && isequal(size(D), size(p.C)) && isnumeric(be) && isscalar(be) && be >= 0;
if ~fits, [D, be] = deal(p.C, 1); end
for k = 1:3
    [r.errsokm_E(k), r.errsokm_G(:, k)] = errsokm(r.errsokm_w(:, k), D, be);
end
if isfield(p.opt, 'errfun')
    start = r.w0 / sqrt(r.w0' * p.C * r.w0);
    r.errfun_w = [start, r.w(:), (start + r.w(:)) / 2];
    for k = 1:3
        [r.errfun_E(k), r.errfun_G(:, k)] = p.opt.errfun(r.errfun_w(:, k), p.D, p.be);
    end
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


function files = own_files(folder)
listing = what(folder);
if isempty(listing) || isempty(listing(1).mat)
    error('record_runs:own', 'own must be a folder with .mat files: %s', folder);
end
files = cellfun(@(file) {fullfile(folder, file)}, listing(1).mat(:));
end


function p = own_problem(file)
p = load(file);
if ~all(isfield(p, {'w', 'C', 'D', 'be'}))
    error('record_runs:own', 'the file must hold w, C, D and be');
end
if ~isfield(p, 'W'), p.W = []; end
if ~isfield(p, 'opt') || isempty(p.opt), p.opt = struct('verbose', false); end
for name = {'w', 'C', 'D', 'be', 'W'}
    value = p.(name{1});
    if isnumeric(value) || islogical(value), p.(name{1}) = double(value); end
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
