function [E, G] = errsokm(w, D, be)
%ERRSOKM Cost w'*D*w + be*|w|_1^2/|w|_2^2 and its gradient, with sign(0) = 0.
%   Reconstructed from Vollgraf and Obermayer's usage page. Not their code.
%   SPDX-License-Identifier: BSD-3-Clause

ratio = sum(abs(w)) / (w' * w);
Dw = D * w;
E = w' * Dw + be * ratio * sum(abs(w));
G = Dw + D' * w + 2 * be * ratio * (sign(w) - ratio * w);
end
