"""Two Ray nodes on loopback, until standard input closes. It prints their address."""

import sys

from stretto.cluster.session import confined

if __name__ == "__main__":
    with confined():
        from ray.cluster_utils import Cluster

        sizes = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20}
        quiet = {"include_dashboard": False, "_system_config": {"enable_metrics_collection": False}}
        cluster = Cluster(
            initialize_head=True, head_node_args=sizes | quiet, enable_token_auth=False
        )
        cluster.add_node(**sizes)
    print(f"address {cluster.address}", flush=True)
    sys.stdin.read()
    cluster.shutdown()
