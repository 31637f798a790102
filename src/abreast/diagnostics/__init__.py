"""Tools that tell the user what ran in parallel, whether it was right, and what to change.

report           what a model's calls did, with `report_facts`, `report_advice` and `report_view`
verify           compares the user's own step split and on one device; the result is `verification`
machine_checkup  `abreast doctor`: the facts from `machine`, and the findings of `machine_checks`
"""
