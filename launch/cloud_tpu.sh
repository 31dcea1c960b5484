#!/usr/bin/env bash
# One `jaxdp train` over every host of a Cloud TPU slice that already exists:
#   launch/cloud_tpu.sh NAME ZONE --data=tfds:cifar10 --model=wide_resnet --out=run
# It installs this checkout's last commit on each host. Every host must be able to read the data.
# JAX's process 0, which need not be worker 0, writes --out.
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 NAME ZONE [flags of jaxdp train]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

on_every_host() {
  gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$1"
}

git -C "$(dirname "$0")/.." archive --prefix=jaxdp/ --output="$scratch/jaxdp.tar.gz" HEAD
gcloud compute tpus tpu-vm scp "$scratch/jaxdp.tar.gz" "$name:" --zone="$zone" --worker=all
# uv brings a Python that is new enough, which the TPU images may lack.
on_every_host "python3 -m pip install -q uv && python3 -m uv venv -q --clear --python=3.12 jaxdp-env &&
  python3 -m uv pip install -q --python=jaxdp-env 'jaxdp-privacy[tfds] @ ./jaxdp.tar.gz' 'jax[tpu]'"
on_every_host "jaxdp-env/bin/jaxdp $(printf '%q ' train --distributed "$@")"
