kind: wandb
project: tern
entity: null
name: null  # the name of the run's folder
offline: null  # online where wandb has a key and reaches its server, else offline
