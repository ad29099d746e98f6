"""`fit`: finding the cheapest way to run a step within a memory budget.

Terms used in this folder:

- A *block* is a submodule that a plan may put in a scope, such as one layer of a transformer.
- A *rule* says which ops of a block are recomputed. A plan is a rule for each of some blocks.
- A *trial* is one run of the user's step during planning.
- A *moment* is a position in the sequence of allocations, frees and marks of one trial. No clock is involved, so the
  same step always gives the same plan.

The route, from the user's model to a plan:

1. `blocks.py` finds the blocks.
2. `trial.py` runs the step with every block recomputed whole, so it never needs the memory of a plain step.
   `state.py` puts back what the trials change.
3. During one trial `meter.py` records each allocation, and `trace.py` notes what each op reads and when backward uses
   each saved tensor. `digest.py` turns both into the plain records of `records.py`.
4. `choices.py` lists the rules worth considering for a block, and `simulate.py` says how much memory a rule needs at
   each moment. `solve.py` combines the blocks into the curve of peak against cost. None of these imports torch.
5. `fit.py` picks a point of the curve and measures it in another trial. If the prediction was too low, it picks again.
6. `plan.py` is what the user gets, and `files.py` saves and loads it.

A wrong prediction can cost memory or time. It cannot change a gradient: a rule only tells the engine which ops to
record, and the engine still stores whatever it cannot recompute exactly.
"""
