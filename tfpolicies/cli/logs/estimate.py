"""Estimates the mean return of POLICY, a policy file, a checkpoint or a run, from LOGS.

Each row of the logs has an observation, an action, a reward, and the log_prob or the propensity
with which the action was drawn. Where the logs cannot support a number, the command says why, and
its exit status is 1.
"""

import argparse

import tfpolicies
from tfpolicies._system import files
from tfpolicies.cli import command, literals, policy_source, user_code
from tfpolicies.cli.command import SWITCH
from tfpolicies.cli.logs import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, number = parser.add_argument, command.flag_type(literals.number)
    add("policy", metavar="POLICY", type=files.expand)
    arguments.add(parser)
    add("--gamma", type=number, help="The discount. Default: 1.")
    add("--greedy", action=SWITCH, help="Judge the greedy choices. Any floats are still sampled.")
    critic = "A saved critic of the policy's returns, for the doubly robust estimate."
    add("--critic", metavar="FILE", type=files.expand, help=critic)
    add("--self-normalized", action=SWITCH, help="Divide the weights by their mean. Default: yes.")
    add("--confidence", type=number, help="That of the interval. Default: 0.95.")


def run(options: argparse.Namespace) -> None:
    names = "gamma", "self_normalized", "confidence", "seed"
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    with arguments.logs(options) as logs:
        policy = policy_source.load(policy_source.find(options.policy), options.imports or ())
        if options.greedy:
            policy = tfpolicies.ExploringPolicy(policy, temperature=0)
        if options.critic:
            own = user_code.import_all(options.imports or ())
            given["critic"] = tfpolicies.load(options.critic, own)
        result = tfpolicies.offline.estimate(policy, logs, **given)
    print(result, *result.warnings, sep="\n")
