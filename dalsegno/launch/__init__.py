"""Starting a job: the launcher, and the process of each rank."""
