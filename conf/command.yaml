# Hydra leaves the working directory and logging alone: all that a command writes goes to `out`.
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
  help:
    template: |
      Usage: tern ${hydra.job.config_name} KEY=VALUE ... [--multirun]

      Groups, chosen as GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Keys and their values (??? is required):

      $CONFIG

defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
