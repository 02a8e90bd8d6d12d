"""`recjobs refresh` for spark-submit, with the same flags:

spark-submit --properties-file spark-conf/local.conf jobs/refresh.py --output WHERE [--follow]
"""

import sys

from recjobs.cli import main

if __name__ == "__main__":
    main(["refresh", *sys.argv[1:]])
