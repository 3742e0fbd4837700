//! Changes to the `ttl` and the egress list of a container that exists already.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bulkhead_vmm::egress::Rule;
use futures_util::future::join_all;
use tracing::warn;

use super::index::Index;
use super::lifecycle::Command;
use super::{Caller, Container, Containers, Record, Stop, View, policy};
use crate::audit::Action;
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::settings::TimeSpan;

/// What is to change. Each part that is `None` stays as it is.
#[derive(Clone, Default)]
pub struct PolicyChange {
    pub expires: Option<SystemTime>,
    pub egress: Option<Vec<Rule>>,
}

impl PolicyChange {
    /// Returns `record` with the change made.
    pub(super) fn applied_to(&self, record: &Record) -> Record {
        let mut changed = record.clone();
        if let Some(expires) = self.expires {
            changed.policy.expires = Some(expires);
            changed.policy.ttl = Some(lifetime(record, expires));
        }
        if let Some(rules) = &self.egress {
            changed.policy.egress.rules = Some(rules.clone());
        }
        changed
    }

    /// Refuses what would give `record` more than the policy `bounds` has.
    fn check_within(&self, record: &Record, bounds: &Policy) -> Result<()> {
        if let Some(expires) = self.expires {
            let longest = bounds.ttl.map(|ttl| record.created + ttl.0);
            let latest = longest.into_iter().chain(bounds.expires).min();
            if let Some(latest) = latest.filter(|latest| expires > *latest) {
                let limit = lifetime(record, latest);
                let reason = format!("the container may live for {limit} from its creation");
                return Err(Error::refused("ttl", reason));
            }
        }
        self.egress
            .iter()
            .try_for_each(|rules| bounds.check_egress(rules))
    }

    /// Returns what has to change in `own`, so that it has no more than its `creator`.
    fn to_follow(creator: &Policy, own: &Policy) -> Self {
        let is_later = |limit: &SystemTime| own.expires.is_none_or(|expires| expires > *limit);
        let common_rules = || {
            let rules = |policy: &Policy| policy.egress.rules.clone().unwrap_or_default();
            let mut common = rules(own);
            common.retain(|rule| creator.egress.allows(rule));
            let narrower = rules(creator).into_iter();
            let narrower: Vec<_> = narrower
                .filter(|rule| own.egress.allows(rule) && !common.contains(rule))
                .collect();
            [common, narrower].concat()
        };
        Self {
            expires: creator.expires.filter(is_later),
            egress: (!creator.egress.includes(&own.egress)).then(common_rules),
        }
    }

    fn is_empty(&self) -> bool {
        self.expires.is_none() && self.egress.is_none()
    }
}

/// Returns the time from the container's creation until `expires`, in whole seconds and at least one.
fn lifetime(record: &Record, expires: SystemTime) -> TimeSpan {
    let exact = expires.duration_since(record.created).unwrap_or_default();
    TimeSpan(Duration::from_secs(exact.as_secs().max(1)))
}

impl Index {
    /// Returns the containers that `record` comes from, and that still exist.
    pub(super) fn ancestors_of(&self, record: &Record) -> impl Iterator<Item = Arc<View>> {
        (record.policy.ancestors()).filter_map(|id| Some(self.find(id.as_str()).ok()?.view()))
    }

    /// Refuses a container that has not followed a change to one of its ancestors. It could not, or was being created.
    pub(super) fn check_within_ancestors(&self, record: &Record) -> Result<()> {
        for ancestor in self.ancestors_of(record) {
            let change = PolicyChange::to_follow(&ancestor.policy, &record.policy);
            if !change.is_empty() {
                let key = change.egress.map_or("ttl", |_| "egress");
                let reason = format!(
                    "container {}, which created this one, now has less",
                    ancestor.name
                );
                return Err(Error::refused(key, reason));
            }
        }
        Ok(())
    }
}

fn descends_from(record: &Record, ancestor: &Id) -> bool {
    record.policy.ancestors().any(|id| id == ancestor)
}

impl Containers {
    /// Changes a container's policy within the operator's and its ancestors'. The containers that come from it are then
    /// narrowed to fit.
    pub async fn change_policy(
        &self,
        container: Arc<Container>,
        change: PolicyChange,
        caller: &Caller,
    ) -> Result<()> {
        if change.is_empty() {
            return Err(Error::invalid("give a Ttl, an Egress list or both"));
        }
        let view = container.view();
        change.check_within(&view, &self.policy_for(caller))?;
        for ancestor in self.index.ancestors_of(&view) {
            change.check_within(&view, &ancestor.policy)?;
        }
        if change.egress.is_some() {
            self.check_egress_can_change(&change.applied_to(&view))?;
        }
        self.apply_change(&container, change, caller).await?;

        let policy = &container.view().policy;
        let mut descendants = self.all();
        descendants.retain(|other| descends_from(&other.view(), &container.id));
        let narrowed = descendants
            .iter()
            .map(|other| self.narrow(other, policy, caller));
        join_all(narrowed).await.into_iter().collect()
    }

    /// Narrows a container's policy to fit `bounds`. One that cannot be is stopped, so that what a container has created
    /// never holds up a change.
    async fn narrow(&self, container: &Container, bounds: &Policy, caller: &Caller) -> Result<()> {
        let view = container.view();
        let mut change = PolicyChange::to_follow(bounds, &view.policy);
        let shares_a_vm = !self.index.sharers_of(&view).is_empty();
        let mut must_stop = change.egress.is_some()
            && (shares_a_vm
                || self
                    .check_egress_can_change(&change.applied_to(&view))
                    .is_err());
        change.egress.take_if(|_| must_stop);
        if !change.is_empty()
            && let Err(error) = self.apply_change(container, change, caller).await
        {
            warn!(
                "narrow the policy of container {}: {error}",
                container.id.short()
            );
            must_stop = true;
        }
        let at_once = Stop {
            seconds: Some(0),
            ..Stop::default()
        };
        if must_stop
            && let Err(error) = container.stop(&at_once).await
            && !container.is_removed()
        {
            return Err(error.prefixed(format_args!("stop container {}", view.name)));
        }
        Ok(())
    }

    async fn apply_change(
        &self,
        container: &Container,
        change: PolicyChange,
        caller: &Caller,
    ) -> Result<()> {
        container
            .send(|reply| Command::ChangePolicy { change, reply })
            .await?;
        let policy = &container.view().policy;
        let action = Action::Policy {
            container: &container.id,
            ttl: policy.ttl,
            egress: policy.egress.rules.as_deref(),
        };
        self.services.audit.record(&caller.who, action);
        Ok(())
    }

    /// Those that share the container's VM do not count if it has created them, since they are stopped.
    fn check_egress_can_change(&self, changed: &Record) -> Result<()> {
        let sharers = self.index.sharers_of(changed);
        if !sharers
            .iter()
            .all(|other| descends_from(other, &changed.id))
        {
            let reason = "containers that share a VM must keep the same egress list";
            return Err(Error::refused("egress", reason));
        }
        policy::check_name_servers(changed)?;
        policy::check_host_network(changed, &self.services.host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::parse_egress;

    fn with_egress(list: Option<&str>) -> Policy {
        let mut policy = Policy::default();
        policy.egress.rules = list.map(|list| parse_egress(list).unwrap());
        policy
    }

    #[test]
    fn a_created_container_keeps_only_what_both_lists_allow() {
        let creator = with_egress(Some("*.a.example, b.example:443, c.example"));
        for (own, kept) in [
            (
                Some("x.a.example, b.example, d.example"),
                Some("x.a.example, b.example:443"),
            ),
            (None, Some("*.a.example, b.example:443, c.example")),
            (Some("d.example"), Some("none")),
            (Some("c.example:80"), None),
        ] {
            let change = PolicyChange::to_follow(&creator, &with_egress(own));
            assert_eq!(change.egress, with_egress(kept).egress.rules, "{own:?}");
        }
    }
}
