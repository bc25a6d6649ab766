"""The one step from every rank's rows to a decision: attack, exchange, judge, combine, spread."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ddp_byz.attacks import Adversary
from ddp_byz.cohorts import Round, Server
from ddp_byz.distributed.buffers import BufferMedian
from ddp_byz.distributed.decision import Decision, Submission
from ddp_byz.distributed.exchanges import Exchange, RootExchange
from ddp_byz.distributed.placement import as_slice
from ddp_byz.rules import Pipeline
from ddp_byz.rules.context import NO_ONE, Context
from ddp_byz.rules.ledger import Ledger
from ddp_byz.rules.rejections import rejected_rows


class Aggregator:
    """It serves flat mode, hierarchical mode and `register`. Every rank has one.

    Args:
        exchange: Moves the rows. The workers write theirs into `exchange.rows`.
        rule: Combines them.
        ledger: Is kept up to date with what is found against the workers.
        adversary: The attack, if one is simulated.
        attackers: The places of all who may ever make it.
        server: Judges cohorts before the rule, in hierarchical mode.
        finds_rejections: Whether to tell which single rows the rule rejected. It can cost a pass.
    """

    def __init__(
        self,
        exchange: Exchange,
        rule: Pipeline,
        ledger: Ledger,
        *,
        adversary: Adversary | None = None,
        attackers: np.ndarray = NO_ONE,
        server: Server | None = None,
        finds_rejections: bool = False,
    ) -> None:
        self.exchange, self.rule, self.ledger, self.server = exchange, rule, ledger, server
        self.adversary, self.finds_rejections = adversary, finds_rejections
        self.attacker_hosts = np.unique(exchange.placement.hosts[attackers])
        self._buffer_median = BufferMedian(exchange)

    def step(self, submission: Submission, context: Context) -> Decision:
        """Every rank calls this, once its workers' rows are in the exchange."""
        exchange = self.exchange
        exchange.begin(context)
        self._attack(submission.attacking, context)
        decision = Decision(result=exchange.result, rejected=np.zeros(len(context.ids), dtype=bool))
        if (updates := exchange.collect()) is None:
            exchange.spread(None)
        else:
            decision = self._judge(replace(decision, updates=updates), context)
            decision = self._combine(decision, context)
        decision = self._agree(decision, context)
        return replace(decision, buffers=self._buffers(submission, decision, context))

    def _attack(self, attacking: np.ndarray, context: Context) -> None:
        """Replace the attackers' rows by what they send."""
        exchange, adversary = self.exchange, self.adversary
        if adversary is None or not len(attacking):
            return
        if not adversary.is_omniscient:
            if len(own := np.intersect1d(attacking, exchange.own, assume_unique=True)):
                spoilt = adversary.make(exchange.own_rows(own), own, context)
                exchange.rows[as_slice(own - exchange.own[0])] = spoilt.local()
        elif len(honest := np.setdiff1d(context.present, attacking, assume_unique=True)):
            if adversary.searches_rule and adversary.rule is self.rule:
                self._show_rule_state()
            if (seen := exchange.show(honest, self.attacker_hosts)) is not None:
                exchange.replace(attacking, adversary.make(seen, attacking, context))
        exchange.stopwatch.lap("attack")

    def _show_rule_state(self) -> None:
        """Attackers know the rule as it is now, even where only rank 0 runs it."""
        ranks = self.exchange.ranks
        if isinstance(self.exchange, RootExchange) and ranks.size > 1:
            state = ranks.share(self.rule.state_dict() if ranks.is_root else {})
            if not ranks.is_root:
                self.rule.load_state_dict(state)

    def _judge(self, decision: Decision, context: Context) -> Decision:
        """The server, if there is one, leaves out cohorts and names clients to remove."""
        if self.server is None or decision.updates is None:
            return decision
        round = Round.of(decision.updates.matrix(), context)
        verdict, rejected = self.server.judge(round), decision.rejected.copy()
        for cohort, is_kept in zip(round.cohorts, verdict.keep, strict=True):
            rejected[cohort] = not is_kept
        self.exchange.stopwatch.lap("defense")
        decision = replace(decision, updates=decision.updates[verdict.keep], rejected=rejected)
        return replace(decision, removed=verdict.removed, round=round, verdict=verdict)

    def _combine(self, decision: Decision, context: Context) -> Decision:
        """Run the rule, for as many forged rows as their number allows, and spread its result."""
        exchange, updates = self.exchange, decision.updates
        assert updates is not None
        if (f := self.rule.largest_f(len(updates))) is None:
            exchange.spread(updates.full(0))
            return replace(decision, skipped=True)
        proposal = self.rule.propose(updates, context, f)
        exchange.spread(proposal.row)
        self.rule.keep_state(proposal, exchange.result[None])
        if self.finds_rejections:
            decision.rejected[context.present] = rejected_rows(
                updates, proposal.row, exchange.result
            )
        return replace(decision, row=proposal.row)

    def _agree(self, decision: Decision, context: Context) -> Decision:
        """Tell every rank what was found, and enter it in the ledger."""
        if self.server is None and not self.finds_rejections:
            return decision  # nothing was looked for, which spares a round of messages
        findings = decision.rejected, decision.removed, decision.skipped
        rejected, removed, skipped = self.exchange.agree(findings)
        if self.finds_rejections:
            self.ledger.note_rejections(rejected)
        for place, evidence in removed:
            self.ledger.remove(place, context.step, evidence)
        self.exchange.stopwatch.lap("exchange")
        return replace(decision, rejected=rejected, removed=removed, skipped=skipped)

    def _buffers(
        self, submission: Submission, decision: Decision, context: Context
    ) -> list[torch.Tensor]:
        """The median over the workers who computed or, with a server, the cohorts that it kept."""
        if not submission.buffers or decision.skipped:
            return []
        dropped = np.flatnonzero(decision.rejected) if self.server else NO_ONE
        context = context.without(np.union1d(submission.idle, dropped))
        medians = self._buffer_median(submission.buffers, context) if len(context.present) else []
        self.exchange.stopwatch.lap("exchange")
        return medians

    def state_dict(self) -> dict[str, Any]:
        """What this rank holds: all is on rank 0, but the attack's state, which is on its hosts."""
        is_server = self.server is not None and self.exchange.ranks.is_root
        return {
            "rule": self.rule.state_dict(),
            "attack": self.adversary and self.adversary.state_dict(),
            "ledger": self.ledger.state_dict(),
            "server": self.server.state_dict() if self.server and is_server else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rule.load_state_dict(state["rule"])
        if self.adversary is not None and state["attack"] is not None:
            self.adversary.load_state_dict(state["attack"])
        self.ledger.load_state_dict(state["ledger"])
        if self.server is not None and self.exchange.ranks.is_root:
            self.server.load_state_dict(state["server"])
