"""What `checkpoint_scope.fit` achieves, and what planning costs."""
