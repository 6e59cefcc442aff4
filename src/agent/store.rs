//! State that must outlive the module: one versioned JSON file for each part.

use std::cell::{Ref, RefCell, RefMut};
use std::path::PathBuf;
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::report::Problems;
use crate::files::write_atomically;
use crate::home::Home;
use crate::text::sha256_hex;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    /// A machine image clones the file, so it says whose it is.
    instance_id: Option<String>,
    data: T,
}

pub struct Stored<T> {
    path: PathBuf,
    problems: Problems,
    owner: RefCell<Option<String>>,
    data: RefCell<T>,
    saved_digest: RefCell<String>,
}

impl<T: Default + Serialize + DeserializeOwned> Stored<T> {
    /// A file that cannot be used is reported and moved aside; the part then starts empty.
    pub fn open(home: &Home, name: &str, problems: &Problems) -> Self {
        let path = home.state().join(format!("{name}.json"));
        let read = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok((None, T::default())),
            Err(error) => Err(error.to_string()),
            Ok(bytes) => decode(&bytes)
                .inspect_err(|_| _ = fs::rename(&path, path.with_extension("json.unreadable"))),
        };
        let (owner, data) = read.unwrap_or_else(|cause| {
            problems.set(
                &format!("read {name}"),
                Some(format!(
                    "could not read {} ({cause}); going on without it",
                    path.display()
                )),
            );
            Default::default()
        });
        Stored {
            path,
            problems: problems.clone(),
            owner: owner.into(),
            data: data.into(),
            saved_digest: RefCell::default(),
        }
    }

    pub fn get(&self) -> Ref<'_, T> {
        self.data.borrow()
    }

    /// In memory only, until the next [`Self::save`].
    pub fn get_mut(&self) -> RefMut<'_, T> {
        self.data.borrow_mut()
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.get_mut());
        self.save();
        result
    }

    /// Writes only what has changed. A failure is reported, and holds nothing up.
    pub fn save(&self) {
        let envelope = Envelope {
            version: FORMAT_VERSION,
            instance_id: self.owner.borrow().clone(),
            data: &*self.get(),
        };
        let bytes = serde_json::to_vec(&envelope).unwrap_or_default();
        let digest = sha256_hex(&bytes);
        if *self.saved_digest.borrow() == digest {
            return;
        }
        let failure = write_atomically(&self.path, &bytes).err().map(|error| {
            format!(
                "could not write {} ({}), so a restart would forget it; check the disk",
                self.path.display(),
                error.kind()
            )
        });
        if failure.is_none() {
            self.saved_digest.replace(digest);
        }
        self.problems.set(&self.path.to_string_lossy(), failure);
    }

    /// Marks the state as this instance's. If it was another's, only what `keep` returns is left of it.
    pub fn adopt(&self, instance_id: &str, keep: impl FnOnce(T) -> T) {
        if self
            .owner
            .replace(Some(instance_id.to_owned()))
            .is_some_and(|owner| owner != instance_id)
        {
            self.data.replace(keep(self.data.take()));
        }
        self.save();
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<(Option<String>, T), String> {
    let damaged = |error: serde_json::Error| format!("it is damaged at column {}", error.column());
    let envelope: Envelope<&RawValue> = serde_json::from_slice(bytes).map_err(damaged)?;
    if envelope.version != FORMAT_VERSION {
        return Err(format!(
            "its format is version {}, and this release reads {FORMAT_VERSION}",
            envelope.version
        ));
    }
    Ok((
        envelope.instance_id,
        serde_json::from_str(envelope.data.get()).map_err(damaged)?,
    ))
}

/// The samples were written in mid-drain by a release of that version. They never change: a new version adds its own.
#[test]
fn files_of_version_1_open_whole() {
    fn assert_nothing_is_lost<T: Serialize + DeserializeOwned>(text: &str) {
        let (_, data) = decode::<T>(text.as_bytes()).unwrap();
        assert_eq!(
            serde_json::json!(data),
            serde_json::from_str::<serde_json::Value>(text).unwrap()["data"]
        );
    }
    assert_nothing_is_lost::<super::life::Life>(include_str!("stored-v1/lifecycle.json"));
    assert_nothing_is_lost::<super::drain::Record>(include_str!("stored-v1/drain.json"));
    assert_nothing_is_lost::<super::scaler::Policies>(include_str!("stored-v1/scaling.json"));
    assert_nothing_is_lost::<super::tasks::Ledger>(include_str!("stored-v1/tasks.json"));
    assert_nothing_is_lost::<crate::protocol::History>(include_str!("stored-v1/history.json"));
}
