"""`nccl-jobs`: finds, shows and stops running jobs from another shell."""
