"""`recjobs run` for spark-submit, with the same flags:

spark-submit --properties-file spark-conf/local.conf jobs/nightly.py --events TABLE --output WHERE
"""

import sys

from recjobs.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
