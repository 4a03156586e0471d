//! A CUDA stream with its graphs and its page-locked host memory.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};
use dacapo_graph::Result;
use rayon::prelude::*;

use super::cuda::{check, enter, enter_alone};
use super::{Call, Queue, Recording};

/// Uploads wait for the device once this much is under way.
const MOST_STAGED_BYTES: usize = 64 << 20;
/// What one thread copies. A single one cannot keep up with the bus while it also faults the file in.
const COPY_BYTES: usize = 256 << 10;

/// Page-locked memory, which the device copies to and from without the host's help.
struct Pinned {
    start: *mut c_void,
    len: usize,
}

impl Pinned {
    const EMPTY: Self = Self { start: null_mut(), len: 0 };

    /// No copy may be under way.
    fn resize(&mut self, context: &CudaContext, len: usize) -> Result<()> {
        let _alone = enter_alone(context)?;
        // SAFETY: the context is current, the old memory is ours and idle, and the new is zeroed
        // before anything can borrow it.
        unsafe {
            if self.len > 0 {
                check(sys::cuMemFreeHost(std::mem::replace(self, Self::EMPTY).start))?;
            }
            if len > 0 {
                check(sys::cuMemHostAlloc(&mut self.start, len, 0))?;
                self.start.cast::<u8>().write_bytes(0, len);
            }
        }
        self.len = len;
        Ok(())
    }
}

/// A second stream, and the event by which it and the first wait for each other.
#[derive(Clone, Copy)]
struct Aside {
    stream: sys::CUstream,
    reached: sys::CUevent,
}

impl Aside {
    /// Makes `follower` wait for what `leader` holds now. A wait ignores later records of its event.
    fn order(self, leader: sys::CUstream, follower: sys::CUstream) -> Result<()> {
        // SAFETY: the streams and the event live as long as their queue, which is the only caller.
        unsafe {
            check(sys::cuEventRecord(self.reached, leader))?;
            check(sys::cuStreamWaitEvent(follower, self.reached, 0))
        }
    }
}

/// The context must be current.
fn stream_and_event() -> Result<(sys::CUstream, sys::CUevent)> {
    let (mut stream, mut event) = (null_mut(), null_mut());
    // SAFETY: the pointers are to live handles.
    unsafe {
        check(sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        check(sys::cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
    }
    Ok((stream, event))
}

pub struct CudaQueue {
    context: Arc<CudaContext>,
    stream: sys::CUstream,
    /// Marks the end of a download that other work follows.
    downloaded: sys::CUevent,
    /// Made for the first copy that runs beside other work.
    aside: Option<Aside>,
    overlaps: bool,
    cublas: Option<super::cublas::Cublas>,
    graphs: Vec<sys::CUgraphExec>,
    outgoing: Pinned,
    /// The bytes of `outgoing` that the device may still be reading.
    staged: usize,
    incoming: Pinned,
}

// SAFETY: CUDA's handles may be used from any thread that makes their context current, as every method does.
unsafe impl Send for CudaQueue {}

impl CudaQueue {
    /// With `overlaps`, a kernel may start before the one before it has finished.
    pub fn new(context: Arc<CudaContext>, overlaps: bool) -> Result<Self> {
        enter(&context)?;
        let (stream, downloaded) = stream_and_event()?;
        Ok(Self {
            downloaded,
            aside: None,
            context,
            stream,
            overlaps,
            cublas: None,
            graphs: Vec::new(),
            outgoing: Pinned::EMPTY,
            staged: 0,
            incoming: Pinned::EMPTY,
        })
    }

    fn capture(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Recording> {
        let _alone = enter_alone(&self.context)?;
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the context is current. The capture ends whatever the launches return, and the
        // graph is destroyed only after its last use.
        unsafe {
            check(sys::cuStreamBeginCapture_v2(
                self.stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            ))?;
            let launched = work(self);
            launched.and(check(sys::cuStreamEndCapture(self.stream, &mut graph)))?;
            let instantiated = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0);
            sys::cuGraphDestroy(graph);
            check(instantiated)?;
        }
        self.graphs.push(executable);
        Ok(Recording(self.graphs.len() - 1))
    }

    fn start_download(&mut self, from: u64, bytes: usize) -> Result<()> {
        if bytes.max(8) > self.incoming.len {
            self.incoming.resize(&self.context, bytes.max(8))?;
        }
        enter(&self.context)?;
        if bytes > 0 {
            // SAFETY: `incoming` is page-locked and large enough, and nothing borrows it now.
            check(unsafe { sys::cuMemcpyDtoHAsync_v2(self.incoming.start, from, bytes, self.stream) })?;
        }
        Ok(())
    }
}

impl Queue for CudaQueue {
    fn upload(&mut self, mut to: u64, bytes: &[u8]) -> Result<()> {
        enter(&self.context)?;
        for piece in bytes.chunks(MOST_STAGED_BYTES / 8) {
            let wanted = self.staged + piece.len();
            if wanted > self.outgoing.len {
                self.finish()?;
                if self.outgoing.len < MOST_STAGED_BYTES {
                    self.outgoing.resize(&self.context, (4 * wanted).min(MOST_STAGED_BYTES))?;
                }
            }
            // SAFETY: the range lies within `outgoing`, past all that the device may be reading.
            let room = unsafe {
                std::slice::from_raw_parts_mut(self.outgoing.start.cast::<u8>().add(self.staged), piece.len())
            };
            if piece.len() <= COPY_BYTES {
                room.copy_from_slice(piece);
            } else {
                room.par_chunks_mut(COPY_BYTES)
                    .zip(piece.par_chunks(COPY_BYTES))
                    .for_each(|(to, from)| to.copy_from_slice(from));
            }
            // SAFETY: `room` is page-locked and stays untouched until the stream has been waited for.
            check(unsafe { sys::cuMemcpyHtoDAsync_v2(to, room.as_ptr().cast(), piece.len(), self.stream) })?;
            self.staged += piece.len();
            to += piece.len() as u64;
        }
        Ok(())
    }

    fn launch(&mut self, calls: &[Call]) -> Result<()> {
        enter(&self.context)?;
        // SAFETY: the attribute is a plain C struct, for which zeros are valid.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        for (index, call) in calls.iter().enumerate() {
            let config = sys::CUlaunchConfig {
                gridDimX: call.grid[0],
                gridDimY: call.grid[1],
                gridDimZ: call.grid[2],
                blockDimX: call.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: call.shared_bytes,
                hStream: self.stream,
                attrs: &mut overlap,
                // The first kernel reads the step and the state at once, so it has to wait for all earlier work.
                numAttrs: u32::from(self.overlaps && index > 0),
            };
            let mut parameters = [call.words.as_ptr().cast_mut().cast::<c_void>()];
            // SAFETY: the kernel's one parameter is the `Args` that was declared along with these words,
            // and the call copies it. Its pointers are to allocations that outlive the queue's work.
            check(unsafe {
                sys::cuLaunchKernelEx(
                    &config,
                    call.function.0 as sys::CUfunction,
                    parameters.as_mut_ptr(),
                    null_mut(),
                )
            })?;
        }
        Ok(())
    }

    fn record(&mut self, calls: &[Call]) -> Result<Recording> {
        self.capture(|queue| queue.launch(calls))
    }

    fn record_gemms(&mut self, gemms: &[super::Gemm]) -> Result<Option<Recording>> {
        if self.cublas.is_none() {
            let _alone = enter_alone(&self.context)?;
            self.cublas = super::cublas::Cublas::open(self.stream.cast())?;
        }
        let Some(cublas) = self.cublas.take() else { return Ok(None) };
        enter_alone(&self.context).and_then(|_alone| cublas.multiply(&gemms[0]))?;
        let recording = self.capture(|_| gemms.iter().try_for_each(|gemm| cublas.multiply(gemm)));
        self.cublas = Some(cublas);
        recording.map(Some)
    }

    fn replay(&mut self, recording: Recording) -> Result<()> {
        enter(&self.context)?;
        // SAFETY: the graph lives as long as the queue, and its owner keeps the memory that it uses.
        check(unsafe { sys::cuGraphLaunch(self.graphs[recording.0], self.stream) })
    }

    fn download(&mut self, from: u64, bytes: usize) -> Result<&[u8]> {
        self.start_download(from, bytes)?;
        self.finish()?;
        // SAFETY: the copy has finished, and the borrow of `self` keeps the next one away.
        Ok(unsafe { std::slice::from_raw_parts(self.incoming.start.cast(), bytes) })
    }

    fn download_before(&mut self, from: u64, bytes: usize, next: Recording) -> Result<&[u8]> {
        self.start_download(from, bytes)?;
        // SAFETY: the event and the stream are live. Once the event has passed, the copy has finished,
        // and the borrow of `self` keeps the next one away.
        unsafe {
            check(sys::cuEventRecord(self.downloaded, self.stream))?;
            self.replay(next)?;
            check(sys::cuEventSynchronize(self.downloaded))?;
            // All uploads came before it.
            self.staged = 0;
            Ok(std::slice::from_raw_parts(self.incoming.start.cast(), bytes))
        }
    }

    fn copy_aside(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        enter(&self.context)?;
        let aside = match self.aside {
            Some(aside) => aside,
            None => {
                *self.aside.insert(stream_and_event().map(|(stream, reached)| Aside { stream, reached })?)
            }
        };
        aside.order(self.stream, aside.stream)?;
        // SAFETY: both ranges lie in allocations that outlive the queue. Their addresses tell the direction.
        check(unsafe { sys::cuMemcpyAsync(to, from, bytes, aside.stream) })
    }

    fn join(&mut self) -> Result<()> {
        enter(&self.context)?;
        self.aside.map_or(Ok(()), |aside| aside.order(aside.stream, self.stream))
    }

    fn finish(&mut self) -> Result<()> {
        enter(&self.context)?;
        // SAFETY: the stream is live.
        check(unsafe { sys::cuStreamSynchronize(self.stream) })?;
        self.staged = 0;
        Ok(())
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        // After a failure the context is lost, and with it all that would be freed here.
        if self.join().and_then(|()| self.finish()).is_err() {
            return;
        }
        for pinned in [&mut self.outgoing, &mut self.incoming] {
            drop(pinned.resize(&self.context, 0));
        }
        // SAFETY: the stream is idle, and no handle is used again.
        unsafe {
            for &graph in &self.graphs {
                sys::cuGraphExecDestroy(graph);
            }
            sys::cuEventDestroy_v2(self.downloaded);
            sys::cuStreamDestroy_v2(self.stream);
            if let Some(Aside { stream, reached }) = self.aside {
                sys::cuEventDestroy_v2(reached);
                sys::cuStreamDestroy_v2(stream);
            }
        }
    }
}
