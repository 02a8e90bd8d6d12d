"""Times a warm and a cold run after 1% new events, each as a separate process, and evaluates on the next window."""

import tempfile

from benchmarks import public_logs
from benchmarks.daily_replay import read_lists
from benchmarks.next_window import WINDOWS, print_ndcg, split_log
from benchmarks.timing import time_cli


def main():
    parser = public_logs.create_parser(__doc__)
    parser.add_argument("--logs", nargs="+", choices=WINDOWS, default=WINDOWS)
    args = parser.parse_args()
    for name in args.logs:
        past, truth, _ = split_log(public_logs.read_log(name, args.data), *WINDOWS[name])
        is_new = past.timestamp > past.timestamp.quantile(0.99)
        print(f"{name}, {is_new.mean():.1%} new")
        with tempfile.TemporaryDirectory() as directory:
            events, output = public_logs.write_delta(past[~is_new], f"{directory}/events"), f"{directory}/output"
            for label, flags in (("previous run", []), ("warm", []), ("cold", ["--cold"])):
                if label == "warm":
                    public_logs.write_delta(past[is_new], events, "append")
                seconds = time_cli("run", "--events", events, "--output", output, *flags)
                print_ndcg(label, read_lists(output), truth, f"in {seconds:.0f} s")


if __name__ == "__main__":
    main()
