"""The harness behind `pumice bench`.

A family joins by adding a module here, named after it, with a function

    def cases(settings: Settings) -> Iterator[Case | Count | Job]

that allocates nothing itself. `_case.py` defines the types, and `optim.py` is an example. Modules
whose names start with an underscore are the harness. A family may also have
`conclusion(records, settings)`, for a last line under the table, and `is_default(settings)`, if it
should not always run when no family is named.
"""
