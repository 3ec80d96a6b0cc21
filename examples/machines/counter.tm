; Counts in binary for ever. Its tape grows with the logarithm of the steps.
; The head starts on the lowest bit, at the right.

0 1 0 l 0       ; carry
0 * 1 r back
back _ _ l 0    ; return to the lowest bit
back * * r back
