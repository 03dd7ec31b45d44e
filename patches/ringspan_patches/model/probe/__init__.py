"""Trial runs that guard declared code, since a new release can change it. They never run a user's module or hook."""
