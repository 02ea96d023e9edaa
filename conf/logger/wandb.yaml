kind: wandb
project: tern
entity: null
name: null  # the name of the run's folder
offline: null  # online where a W&B key is set up, else offline
