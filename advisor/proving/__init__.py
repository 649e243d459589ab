"""Times a change to a job, and checks what the model is fed."""
