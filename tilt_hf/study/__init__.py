"""Many runs that answer one question.

A file is read (`document`), understood (`design`, `claims`) and expanded (`planning`) into a
`plan`. `executors` do its runs in a `folder`. `scores` and `verdicts` read them for the `report`.
"""
