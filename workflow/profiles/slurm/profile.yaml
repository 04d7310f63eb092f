# snakemake --profile workflow/profiles/slurm --configfile config/qwen3-8b.yaml
#
# Each stage is a Slurm job. The workflow asks for topology.nodes nodes and topology.gpus GPUs on
# each, and the stage starts its own ranks with srun. Add your cluster's settings here.
executor: slurm
jobs: 1 # stages run one at a time
cores: 64 # on each node
latency-wait: 60
retries: 2 # after a failure; a pre-emption or a time limit needs none
default-resources:
  runtime: 2880 # minutes; a stage that needs longer saves, and requeues itself
  mem_mb: 256000 # on each node
  # slurm_account: my-account
  # slurm_partition: gpu
