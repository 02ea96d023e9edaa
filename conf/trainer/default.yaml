# Any other argument of Lightning's Trainer can be added: +trainer.limit_train_batches=2
accelerator: auto  # cuda where there is a GPU, else cpu; Apple's mps is not used
devices: auto  # processes a node: every GPU, one on a CPU, or what torchrun or srun started
num_nodes: 1  # torchrun and srun say it themselves
# auto is bf16-mixed on a GPU that has it, 16-mixed on another GPU, and on a CPU 32-true, which also turns TF32 off.
precision: auto  # fastest is the same, but also bf16-mixed on a CPU that has it
frozen_precision: null  # int8 runs the frozen blocks of an image backbone that trains faster, on an x86 CPU
compile: false  # torch.compile the encoder layers
chunk_size: null  # gradient caching: hold the activations of only so many images or captions at once
gradient_checkpointing: false  # the unfrozen layers of a CLIP or SigLIP keep only their inputs, and run twice
max_epochs: 30  # the run's length in epochs
steps: null  # its length in steps, in place of that; auto follows the size of the data
max_steps: null  # pause there, with the schedule unchanged
checkpoint_every_n_steps: 1000  # and after each validation
log_every_n_steps: 50  # auto: more often in a short run
