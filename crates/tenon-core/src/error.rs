//! The one error type, and its C status.

use crate::abi::*;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    /// Rows that share a site, which a caller that can wait takes another way.
    #[error("{0}")]
    RepeatedSites(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("workspace has {given} bytes; this call needs {needed}")]
    WorkspaceTooSmall { given: usize, needed: usize },
    #[error("{message}")]
    OutOfMemory { message: String, driver_code: i32 },
    #[error("{message}")]
    CudaUnavailable { message: String, driver_code: i32 },
    #[error("{message}")]
    Cuda { message: String, driver_code: i32 },
    #[error("{message}")]
    ContextRuined { message: String, driver_code: i32 },
    #[error("internal fault, please report it: {0}")]
    Internal(String),
    #[error("{0}")]
    CapacityExceeded(String),
}

impl Error {
    pub fn status(&self) -> tenon_status {
        match self {
            Self::Invalid(_) | Self::RepeatedSites(_) => TENON_ERROR_INVALID_ARGUMENT,
            Self::Unsupported(_) => TENON_ERROR_UNSUPPORTED,
            Self::WorkspaceTooSmall { .. } => TENON_ERROR_WORKSPACE_TOO_SMALL,
            Self::OutOfMemory { .. } => TENON_ERROR_OUT_OF_MEMORY,
            Self::CudaUnavailable { .. } => TENON_ERROR_CUDA_UNAVAILABLE,
            Self::Cuda { .. } => TENON_ERROR_CUDA,
            Self::ContextRuined { .. } => TENON_ERROR_CUDA_CONTEXT_RUINED,
            Self::Internal(_) => TENON_ERROR_INTERNAL,
            Self::CapacityExceeded(_) => TENON_ERROR_CAPACITY_EXCEEDED,
        }
    }

    pub fn no_host_memory(bytes: usize) -> Self {
        let message = format!("{bytes} bytes of host memory cannot be allocated; free some and retry");
        Self::OutOfMemory { message, driver_code: 0 }
    }

    /// Says where a fault in the input lies.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(format!("{place}: {message}")),
            Self::RepeatedSites(message) => Self::RepeatedSites(format!("{place}: {message}")),
            Self::Unsupported(message) => Self::Unsupported(format!("{place}: {message}")),
            other => other,
        }
    }

    pub fn driver_code(&self) -> i32 {
        match self {
            Self::OutOfMemory { driver_code, .. }
            | Self::CudaUnavailable { driver_code, .. }
            | Self::Cuda { driver_code, .. }
            | Self::ContextRuined { driver_code, .. } => *driver_code,
            _ => 0,
        }
    }
}

/// Returns [`Error::Invalid`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}

/// Returns [`Error::Unsupported`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! supported {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Unsupported(format!($($message)+)));
        }
    };
}
