"""Records a pipeline's calls as they run."""
