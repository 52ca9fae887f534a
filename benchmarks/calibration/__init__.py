"""Is a default run right, and does `ok` say so? It counts outcomes, and times nothing."""
