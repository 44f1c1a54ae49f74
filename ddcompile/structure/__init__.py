"""From a table to a network's graph.

constraints        required and forbidden edges, tiers, and the limit on parents
scorer, counting   the BDeu or BIC score of a set of variables, by bit sets or a histogram, behind a cache
families           each variable's candidate parents, and its good families among them
links              the pairs of variables that share a family
orders, crossover  annealing over orders; taking the better parts of one graph into another
search             rounds of these, with `families`
thinning           dropping weak edges until a graph compiles
networks           a graph as a network with priors, and its score
structural_em      the search, for a table with missing cells
posterior, mcmc    the probability of each edge: exact, or sampled
learner            all of these together
trees              naive and tree-augmented classifiers

A `Graph` lists each variable's parents. Variables go by their positions in the `Survey`.
"""

from __future__ import annotations

Graph = list[tuple[int, ...]]
