"""Parameters' posteriors from an incomplete data set. `esteps` reduces it, and `methods` chooses the method.

| topic | modules |
|---|---|
| exact | exact, conjugacy; relabelling gives one labelling of an exact posterior |
| EM | em; posterior_mode for priors of any kind; baum_welch, slices and normal_rows for hidden chains |
| Gibbs | gibbs, gibbs_chains, dirichlet_starts, griddy_gibbs, constraints; path_gibbs for hidden chains |
| its modes | metropolis, student_mixture, label_swaps, minor_modes |
| NUTS | nuts, hamiltonian, trajectories, metric, initial_points; mode_jumping, reversible_jump |
| its density | target, coordinates, noncentring |
| all samplers | multistart, convergence, diagnostics |
| belief propagation | bp |
| label switching | labels, symmetry, permutations, ordering |
| results | result, factorised, draws, rao_blackwell; saved is the .ddf file |
| marginal likelihood | marginal_likelihood, bridge, posterior_density, proposals, fundamental_domain |
| after a fit | questions, probabilities, effects, likelihoods, at_draws, replicates, plug_in |
| formulas | formulas; heavy_tails and formula_tails find the moments that do not exist |
"""
