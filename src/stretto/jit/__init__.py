"""The vector language, its targets, the object cache and the thread pool."""
