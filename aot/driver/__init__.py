"""What the pipeline runs its stages with: options, processes, reports and the check on eager."""
