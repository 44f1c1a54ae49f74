"""A log density and its gradient, by reverse-mode differentiation on a tape that one cached kernel interprets.

components              templates of expressions, over many instances at once
priors                  the priors' log densities, and the integrals of conjugate ones
likelihood, cells       the slots that the data use; those of named distributions on numeric states
kalman                  the likelihood of a state space model
graph, assembly         vector operations, simplified; the instructions that run them forward and in reverse
tape, elementary        the interpreter, and its vectorised functions
"""
