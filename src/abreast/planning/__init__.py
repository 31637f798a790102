"""Finds out whether a call can be split, and how: checked, not assumed.

planner      the cache of plans and refusals, and what to do when a plan stops holding
candidates   where the batch might lie in the arguments
rehearsal    tries each candidate on a few rows, with no effect that the user can see:
  trace        records the torch calls for some rows, and for the same rows twice
  analysis     finds the batch in every tensor, and a rule or a refusal for every call
  experiment   tries one call on two halves of random data
  values       compares a split with a whole run, gradients too
audit        compares the real workers with a whole run, at the real size
"""
