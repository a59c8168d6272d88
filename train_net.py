#!/usr/bin/env python
"""Train and evaluate an incremental protocol: python train_net.py --config-file FILE"""

from ilod.cli.train_net import main

if __name__ == "__main__":
    main()
