"""Slurm's variables, as Slurm 22.05 sets them (src/common/env.c) with MpiDefault=pmi2."""

import re

from support.shared import REPOSITORY


def slurm_page_code(language):
    """The only code block of that language in docs/slurm.md."""
    page = (REPOSITORY / "docs/slurm.md").read_text()
    (code,) = re.findall(rf"```{language}\n(.*?)```", page, re.S)
    return code


def slurm_batch_script(tasks=4, nodes=2):
    return {
        "SLURM_JOB_ID": "41",
        "SLURM_NTASKS": str(tasks),
        "SLURM_NNODES": str(nodes),
        "SLURM_CPUS_ON_NODE": "16",
        **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0"),
    }


def slurm_step(rank=1, tasks=2, *, node=1, local_rank=0, per_node="1(x2)"):
    """By default the second of two nodes, with one task on each: the usual home of a launcher."""
    return slurm_batch_script(tasks) | {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_TASKS_PER_NODE": per_node,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(local_rank),
        **dict.fromkeys(["SLURM_PROCID", "PMI_RANK"], str(rank)),
        **dict.fromkeys(["SLURM_STEP_NUM_TASKS", "PMI_SIZE"], str(tasks)),
    }


def slurm_terminal():
    """The shell of `srun -n4 --pty bash`."""
    return slurm_step(0, 4, node=0, per_node="2(x2)") | {"SLURM_PTY_PORT": "36619"}
