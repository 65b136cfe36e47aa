"""In the server's process: from a request of OpenAI's API to jobs, and from their tokens to its answer."""
