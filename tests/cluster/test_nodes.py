"""Two nodes, simulated by network namespaces with a veth pair and separate run and cache directories."""

import shutil
from contextlib import ExitStack

import pytest
from jobs import (
    LAUNCH_DIRECTORY,
    TIMEOUT_SECONDS,
    UNLIMITED_STEPS,
    compute_state_difference,
    create_network_namespace,
    get_last_step,
    get_status,
    kill_descendants,
    launch_process,
    list_logged_steps,
    list_saved_steps,
    make_tiny_arguments,
    read_records,
    read_state,
    run_ip,
    run_job,
    wait_until,
)

pytestmark = pytest.mark.cluster

ADDRESSES = ("10.213.0.1", "10.213.0.2")
INTERFACE = "veth0"


class Node:
    def __init__(self, name, address, directory):
        directory.mkdir()
        self.name, self.address, self.directory = name, address, directory
        self.run, self.log = directory / "run", directory / "log"

    def start(self, command, **env):
        env |= {"GLOO_SOCKET_IFNAME": INTERFACE, "WBGAN_CACHE": str(self.directory / "cache")}
        return launch_process(["ip", "netns", "exec", self.name, *command], self.log, env)

    def fail(self):
        """Kill the processes of this node, and delete its run directory."""
        kill_descendants(self.log)
        shutil.rmtree(self.run)


@pytest.fixture
def nodes(tmp_path):
    with create_network_namespace("first") as first, create_network_namespace("second") as second:
        pair = [
            Node(first, ADDRESSES[0], tmp_path / "first"),
            Node(second, ADDRESSES[1], tmp_path / "second"),
        ]
        run_ip("-n", first, "link", "add", INTERFACE, "type", "veth", "peer", INTERFACE, "netns", second)
        for node in pair:
            run_ip("-n", node.name, "address", "add", f"{node.address}/24", "dev", INTERFACE)
            run_ip("-n", node.name, "link", "set", INTERFACE, "up")
        yield pair


def read_logs(nodes):
    return "\n".join(node.log.read_text() for node in nodes)


@pytest.mark.parametrize(
    ("config_name", "backend", "failed_rank"), [("many-nodes.yaml", "ddp", 0), ("zero.yaml", "zero1", 1)]
)
def test_job_resumes_after_a_failed_node_is_replaced(
    shards, tmp_path, nodes, config_name, backend, failed_rank
):
    def start_launchers(stack, length):
        for rank, node in enumerate(nodes):
            command = ["accelerate", "launch", "--config_file", LAUNCH_DIRECTORY / config_name]
            command += ["--num_machines=2", "--num_processes=2", f"--machine_rank={rank}"]
            command += [f"--main_process_ip={ADDRESSES[0]}", "-m", "wbgan_dist", "train"]
            yield stack.enter_context(
                node.start([*command, *make_tiny_arguments(shards, "run", length, "checkpoint.every=2")])
            )

    survivor = nodes[1 - failed_rank]
    with ExitStack() as stack:
        launchers = list(start_launchers(stack, UNLIMITED_STEPS))
        wait_until(
            lambda: get_last_step(survivor.run) > 5,
            lambda: launchers[0].poll() is None,
            lambda: read_logs(nodes),
        )
        nodes[failed_rank].fail()
        assert launchers[1 - failed_rank].wait(TIMEOUT_SECONDS) != 0
    assert "A process died" in survivor.log.read_text()

    step = list_saved_steps(survivor.run)[-1]
    reference_run = shutil.copytree(survivor.run, tmp_path / "reference")
    run_job("train", *make_tiny_arguments(shards, reference_run, f"train.steps={step + 1}"), processes=2)
    with ExitStack() as stack:
        for launcher in list(start_launchers(stack, f"train.steps={step + 1}")):
            assert launcher.wait(TIMEOUT_SECONDS) == 0, read_logs(nodes)
    for node in nodes:
        assert list_logged_steps(node.run) == list(range(1, step + 2))
        assert (
            compute_state_difference(read_state(node.run, step + 1), read_state(reference_run, step + 1))
            < 1e-5
        )
        starts = read_records(node.run, "starts.jsonl")
        assert [(start["step"], len(start["devices"])) for start in starts] == [(0, 2), (step, 2)]
        assert (starts[-1]["config"]["train.backend"] or "ddp") == backend


def test_elastic_job_continues_when_a_node_leaves_and_rejoins(shards, nodes):
    def start_agent(node):
        arguments = make_tiny_arguments(
            shards, "run", UNLIMITED_STEPS, "checkpoint.every=5", "train.backend=zero2"
        )
        env = {"HEAD": f"{ADDRESSES[0]}:29400", "NODES": "1:2", "PROCESSES": "1", "ADDRESS": node.address}
        return node.start(["bash", LAUNCH_DIRECTORY / "elastic.sh", *arguments], **env)

    def wait_for_training(node_count):
        def is_training():
            starts = read_records(head.run, "starts.jsonl")
            return (
                starts
                and len(starts[-1]["devices"]) == node_count
                and get_last_step(head.run) > starts[-1]["step"] + 10
            )

        wait_until(is_training, lambda: launcher.poll() is None, lambda: read_logs(nodes))

    head, worker = nodes
    with start_agent(head) as launcher, start_agent(worker):
        wait_for_training(2)
        worker.fail()
        wait_for_training(1)
        with start_agent(worker):
            wait_for_training(2)
            launcher.terminate()
            launcher.wait(TIMEOUT_SECONDS)
    step = get_status(head.run)["step"]
    for node in nodes:
        assert get_status(node.run)["state"] == "stopped"
        assert list_logged_steps(node.run) == list(range(1, step + 1))
    assert compute_state_difference(read_state(head.run, step), read_state(worker.run, step)) == 0
