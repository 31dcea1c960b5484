#!/usr/bin/env bash
# One `jaxdp train` over several GPU nodes. Submit it from an environment that has jaxdp and jax[cuda12]:
#   sbatch --partition=NAME launch/gpu_hosts.sbatch --data=FOLDER --model=hf:NAME --mesh=fsdp --out=FOLDER
# JAX finds the other processes through Slurm, and gives each one GPU. So keep the last two counts equal.
#SBATCH --job-name=jaxdp
#SBATCH --time=24:00:00
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
set -euo pipefail

srun --kill-on-bad-exit jaxdp train --distributed "$@"
