//! Which settings and which wrapper apply to each cargo below an agent.
//!
//! A program, a test or a subcommand can start cargo in another project. That cargo inherits the agent's
//! session and has shippy as its wrapper, so shippy looks at each cargo's own project for the rest.

use std::ffi::OsStr;
use std::sync::{Arc, Mutex};

use crate::cargo::{CargoProcess, Wrapper};
use crate::{logging::OrLog, report::Fault};
use crate::{
    relay,
    repository::Repository,
    session::{Session, UnitsCargo},
};

/// Who runs a cargo's units.
pub enum Runner {
    Shippy,
    /// The wrapper that this cargo would have had without an agent above it.
    Another(Wrapper),
    /// The units run without any wrapper.
    Nobody,
}

pub struct Project {
    pub session: Session,
    pub runner: Runner,
    /// What the project asks for and does not get.
    pub warning: Option<(Fault, String)>,
}

impl Project {
    /// `inherited` is the agent's session. It stands as it is for a tool that has cargo built in.
    pub fn of(cargo: Option<&CargoProcess>, inherited: &Session) -> Self {
        let mut project =
            Self { session: inherited.clone(), runner: Runner::Shippy, warning: None };
        project.session.deferral.take_if(|it| !cargo.is_some_and(|cargo| it.applies_to(cargo)));
        let found = cargo.and_then(|cargo| {
            Some((cargo, cargo.environment().or_log("cannot read cargo's variables")?))
        });
        // Any other cargo is above the agent, and not below it.
        let found = found.filter(|(_, environment)| {
            let agent = environment.get(OsStr::new(relay::agreed::VARIABLE));
            agent.and_then(|it| it.to_str()) == inherited.agent.as_deref()
        });
        let Some((cargo, mut environment)) = found else { return project };
        // Where cargo does start another wrapper, that one has had its turn and has started shippy.
        let is_inner = cargo.invocation(&environment).wrapper().is_some_and(|it| it.is_another());
        inherited.wrapper_override.iter().for_each(|it| it.undo(&mut environment));
        let invocation = cargo.invocation(&environment);
        project.session.cargo = inherited.has_box.then(|| UnitsCargo {
            id: cargo.id(),
            flags: invocation.flags(&environment),
            environment: environment.clone(),
        });
        let subject = || format!("the cargo that was started for {}", invocation.project.display());
        let without_cache = |why| format!("{why}; {} runs without the cache", subject());

        if let Some(wrapper) = invocation.wrapper().filter(|it| it.is_another() && !is_inner) {
            project.warning = Some((Fault::Wrapper, without_cache(wrapper.conflict())));
            project.runner = Runner::Another(wrapper);
            return project;
        }
        match Repository::find(&invocation.project) {
            // The file may opt packages out.
            Err(error) => {
                project.warning = Some((Fault::Repository, without_cache(format!("{error:#}"))));
                project.runner = Runner::Nobody;
            }
            Ok(repository) => {
                let is_met = |(name, value): (&String, &String)| {
                    environment.get(OsStr::new(name)).is_some_and(|it| it == &**value)
                };
                if repository.env_digest() != inherited.env && !repository.env.iter().all(is_met) {
                    let text = format!(
                        "[env] in shippy.toml has no effect on {}: start shippy in its place",
                        subject()
                    );
                    project.warning = Some((Fault::Repository, text));
                }
                project.session.move_to(&invocation, repository);
            }
        }
        project
    }
}

/// The agent's view. Most builds have one cargo, so it remembers the last one's project.
pub struct Projects {
    session: Session,
    last: Mutex<Option<(Option<CargoProcess>, Arc<Project>)>>,
}

impl Projects {
    pub fn new(session: Session) -> Self {
        Self { session, last: Mutex::default() }
    }

    /// The project of the relay with this process id.
    pub fn of_relay(&self, id: u32) -> Arc<Project> {
        let cargo = CargoProcess::above(id);
        let mut last = self.last.lock().unwrap_or_else(|it| it.into_inner());
        last.take_if(|(known, _)| *known != cargo);
        let (_, project) = last.get_or_insert_with(|| {
            let project = Project::of(cargo.as_ref(), &self.session);
            (cargo, project.into())
        });
        project.clone()
    }
}
