//! Runs a build's stages, and lets one wait for another's result.
//!
//! The classic builder runs every stage up to the target, one after the other. BuildKit runs only those that the target
//! needs, side by side: each stage waits until another asks for it, and then asks at once for all that it will need.

use bulkhead_dockerfile::{Expander, Instruction, Mount, MountKind, Statement};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::SetOnce;

use super::args::BuildArgs;
use super::bases::PinnedImage;
use super::plan::Plan;
use super::report::{Location, Reporter};
use super::stage::{FinishedStage, Stage};
use super::{Build, BuildError, BuildResult, Report};
use crate::error::{Error, Result};

/// The stages of one build, by their positions in the Dockerfile.
pub struct Stages<'a> {
    build: &'a Build,
    pub plan: &'a Plan,
    wanted: Vec<SetOnce<()>>,
    results: Vec<SetOnce<FinishedStage>>,
}

/// Whether the progress of a BuildKit build shows this step. Those that only change the configuration are left out.
fn changes_files(statement: &Statement) -> bool {
    use bulkhead_dockerfile::ConfigChange::Workdir;
    matches!(
        statement.instruction,
        Instruction::From(_)
            | Instruction::Run(_)
            | Instruction::Copy(_)
            | Instruction::Config(Workdir(_))
    )
}

/// Returns what a step's `--from` or `from=` name, as far as that does not depend on variables.
fn named_sources(instruction: &Instruction, escape: char) -> Vec<String> {
    let expand = |word: &String| {
        let expanded = Expander::new(escape, &[]).word(word).ok();
        expanded.filter(|_| !word.contains('$'))
    };
    let source_of = |text: String| match Mount::parse(&text).ok()?.kind {
        MountKind::Bind { from, .. } => from,
        _ => None,
    };
    match instruction {
        Instruction::Copy(copy) => copy.from.iter().filter_map(expand).collect(),
        Instruction::Run(run) => {
            let mounts = run.mounts.iter().filter_map(expand);
            mounts.filter_map(source_of).collect()
        }
        _ => Vec::new(),
    }
}

/// Numbers the steps in the progress, and reports the start of each.
struct StepCounter {
    /// The name that BuildKit's progress shows before the number.
    stage: Option<String>,
    number: usize,
    count: usize,
}

impl StepCounter {
    async fn report(&mut self, reporter: &Reporter, statement: &Statement) {
        self.number += 1;
        let step = Report::Step {
            stage: self.stage.clone(),
            number: self.number,
            count: self.count,
            text: statement.text.clone(),
        };
        reporter.send(step).await;
    }
}

impl<'a> Stages<'a> {
    pub fn new(build: &'a Build, plan: &'a Plan) -> Self {
        Self {
            build,
            plan,
            wanted: plan.stages.iter().map(|_| SetOnce::new()).collect(),
            results: plan.stages.iter().map(|_| SetOnce::new()).collect(),
        }
    }

    /// Builds every stage up to the target, in order, and returns the target's image.
    pub async fn run_in_order(&self, args: &mut BuildArgs) -> BuildResult<PinnedImage> {
        let reporter = &self.build.reporter;
        let mut counter = StepCounter {
            stage: None,
            number: 0,
            count: self.plan.step_count(),
        };
        for statement in &self.plan.global_args {
            counter.report(reporter, statement).await;
            declare_global(args, statement, reporter)?;
        }
        for position in 0..=self.plan.target {
            self.run_stage(position, args, &mut counter).await?;
        }
        Ok(self.results[self.plan.target].wait().await.result.clone())
    }

    /// Builds the stages that the target needs, side by side, and returns the target's image.
    pub async fn run_needed(&self, args: &mut BuildArgs) -> BuildResult<PinnedImage> {
        for statement in &self.plan.global_args {
            declare_global(args, statement, &self.build.reporter)?;
        }
        self.want(self.plan.target);
        let mut running: FuturesUnordered<_> = (0..self.plan.stages.len())
            .map(|position| self.run_when_wanted(position, args))
            .collect();
        // The stages that nothing wants never end, so this ends with the target.
        loop {
            running.next().await.transpose()?;
            if let Some(target) = self.results[self.plan.target].get() {
                return Ok(target.result.clone());
            }
        }
    }

    async fn run_when_wanted(&self, position: usize, args: &BuildArgs) -> BuildResult<()> {
        self.wanted[position].wait().await;
        let planned = &self.plan.stages[position];
        for statement in &planned.steps {
            for name in named_sources(&statement.instruction, self.plan.escape) {
                // An error comes again when the step is reached.
                if let Ok(Some(other)) = self.find_source(position, &name) {
                    self.want(other);
                }
            }
        }
        let name = planned.base.name.clone();
        let mut counter = StepCounter {
            stage: name
                .or_else(|| (self.plan.stages.len() > 1).then(|| format!("stage-{position}"))),
            number: 0,
            count: 1 + planned
                .steps
                .iter()
                .filter(|step| changes_files(step))
                .count(),
        };
        // The future of a stage is large, and most of a Dockerfile's stages may never be wanted.
        Box::pin(self.run_stage(position, &mut args.clone(), &mut counter)).await
    }

    async fn run_stage(
        &self,
        position: usize,
        args: &mut BuildArgs,
        counter: &mut StepCounter,
    ) -> BuildResult<()> {
        let planned = &self.plan.stages[position];
        let reporter = self.build.reporter.new_track();
        let at = |statement: &Statement| Location::of(statement, &reporter);
        // A step's time is not to include that of the stages which it waits for.
        if let Ok(name) = args.expander_for_from().word(&planned.base.image)
            && let Some(base) = self.find_base(position, &name)
        {
            self.result(base).await;
        }
        counter.report(&reporter, &planned.from).await;
        let mut stage = Stage::begin(self.build, self, position, args, reporter.clone())
            .await
            .map_err(|error| error.at(at(&planned.from)))?;
        for statement in &planned.steps {
            self.wait_for_sources(position, statement).await;
            if !self.build.is_buildkit() || changes_files(statement) {
                counter.report(&reporter, statement).await;
            }
            let outcome = stage.run_step(&statement.instruction).await;
            outcome.map_err(|error| error.at(at(statement)))?;
        }
        // Each stage runs once, so its result is not set yet.
        let _ = self.results[position].set(stage.finish().await?);
        Ok(())
    }

    async fn wait_for_sources(&self, position: usize, statement: &Statement) {
        for name in named_sources(&statement.instruction, self.plan.escape) {
            if let Ok(Some(other)) = self.find_source(position, &name) {
                self.result(other).await;
            }
        }
    }

    fn want(&self, position: usize) {
        // This fails only if the stage is wanted already.
        let _ = self.wanted[position].set(());
    }

    /// Returns the stage that the `FROM` of the stage at `position` means by `name`, if it means one.
    pub fn find_base(&self, position: usize, name: &str) -> Option<usize> {
        let found = self.plan.position_of(&name.to_lowercase());
        found.filter(|found| *found < position && self.build.named_context(name).is_none())
    }

    /// Returns the stage that `--from=name` means in the stage at `position`, if it means one. That is always an
    /// earlier one, so no stages wait for each other.
    pub fn find_source(&self, position: usize, name: &str) -> Result<Option<usize>> {
        let found = match name.parse::<usize>() {
            Ok(number) if number < position => Some(number),
            Ok(_) => return Err(Error::invalid("no earlier stage has that number")),
            Err(_) if self.build.named_context(name).is_some() => None,
            Err(_) => self.plan.position_of(&name.to_lowercase()),
        };
        match found {
            Some(other) if other == position => {
                Err(Error::invalid("refers to current build stage"))
            }
            Some(other) if other > position && self.build.is_buildkit() => {
                Err(Error::Invalid(format!(
                    "cannot copy from stage {name:?}, it needs to be defined before current stage"
                )))
            }
            // To the classic builder, the name of a later stage is an image's.
            found => Ok(found.filter(|other| *other < position)),
        }
    }

    /// Waits for the stage at `position` to be built.
    pub async fn result(&self, position: usize) -> &FinishedStage {
        self.want(position);
        self.results[position].wait().await
    }
}

fn declare_global(
    args: &mut BuildArgs,
    statement: &Statement,
    reporter: &Reporter,
) -> BuildResult<()> {
    let declared = args.declare_global(&statement.instruction);
    declared.map_err(|error| BuildError::from(error).at(Location::of(statement, reporter)))
}
