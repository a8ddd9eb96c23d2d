"""Many runs that answer one question.

A `file` is parsed into a `design`, whose `expansion` is a `plan`. The `executors` do its runs in a
`folder`, and `analysis` reads them for the `report`.
"""
