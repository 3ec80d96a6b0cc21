"""The paper's theorem, running: the language FASP, its compiler, and Turing machines written in it."""
