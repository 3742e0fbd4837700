//! Changes to the `ttl` and the egress list of a container that exists already.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bulkhead_vmm::egress::Rule;

use super::lifecycle::Command;
use super::{Caller, Container, Containers, Record, policy};
use crate::audit::Action;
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

impl Containers {
    /// Changes a container's policy within the operator's, and within its creator's if it has one. The containers that it
    /// has created are then narrowed to fit.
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
        if let Some(creator) = &view.policy.creator
            && let Ok(creator) = self.find(creator.as_str())
        {
            change.check_within(&view, &creator.view().policy)?;
        }
        // Every step is worked out first, so that one which cannot be made leaves all as they are.
        let mut steps = vec![(container, change)];
        let mut next = 0;
        while let Some((container, change)) = steps.get(next) {
            let changed = change.applied_to(&container.view());
            if change.egress.is_some() {
                self.check_egress_can_change(&changed)?;
            }
            let created = self.all().into_iter().filter_map(|other| {
                let own = &other.view().policy;
                let change = PolicyChange::to_follow(&changed.policy, own);
                (own.creator.as_ref() == Some(&changed.id) && !change.is_empty())
                    .then_some((other, change))
            });
            steps.extend(created);
            next += 1;
        }
        for (container, change) in steps {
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
        }
        Ok(())
    }

    fn check_egress_can_change(&self, changed: &Record) -> Result<()> {
        let check = || {
            if !self.index.sharers_of(changed).is_empty() {
                let reason = "containers that share a VM must keep the same egress list";
                return Err(Error::refused("egress", reason));
            }
            policy::check_name_servers(changed)?;
            policy::check_host_network(changed, &self.services.host)
        };
        check().map_err(|error| error.prefixed(format_args!("container {}", changed.name)))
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
