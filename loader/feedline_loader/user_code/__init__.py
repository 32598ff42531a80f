"""Running users' code in worker processes. The server's own process never imports or unpickles it.

    program = workers.load(code)                       # `pool.Workers`, as in `SourceContext`
    results, errors = program.map(task, items, seeds)  # `task(loaded, item)` for each item

The server starts one root process, which imports large libraries once. For each program, the root
forks a parent that loads the code. The parent forks the workers, so they start at once and share
the loaded object's memory. Modules that these processes import must stay light: no DALI.
"""
