# Learn a finite-state machine from labelled sequences, and certify it.
recipe: nfsm
task: cups
