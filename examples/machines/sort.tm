; Sorts a word of a's and b's, by swapping each "ba" and stepping back.
; $INITIAL_TAPE: babbaaba

0 a a r 0
0 b b r seen
0 _ _ l halt
seen b b r seen
seen a b l swap
seen _ _ l halt
swap b a l behind
behind b b r seen
behind * * r 0
