"""Where an LSTM's inputs are."""

# Each of these starts a group, by gate: input, forget, cell, output.
WEIGHTS, RECURRENT_WEIGHTS, BIASES, NORMS = 1, 5, 12, 20
INPUT, FORGET, CELL, OUTPUT = range(4)
PEEPHOLES = {INPUT: 9, FORGET: 10, OUTPUT: 11}
PROJECTION, PROJECTION_BIAS, HIDDEN_STATE, CELL_STATE = 16, 17, 18, 19
