"""Private. The loop, a request's task, the scheduler, the workers, and the cache's budget."""
