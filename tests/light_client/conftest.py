"""`make test-client` runs these in an environment that has only the client. Servers come from another."""

import os

from tests.servers import COMMAND

COMMAND[0] = os.environ["SERVER_PYTHON"]
