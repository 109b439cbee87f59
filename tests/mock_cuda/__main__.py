import subprocess
import sys

from mock_cuda import environment

sys.exit(subprocess.run(sys.argv[2:], env=environment(sys.argv[1])).returncode)
