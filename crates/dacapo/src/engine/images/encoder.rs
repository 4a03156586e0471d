//! Runs a tower: from a view of an image to the embeddings of its tokens.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dacapo_graph::Executor;
use dacapo_models::towers::{Filter, Size, Tower};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

use crate::api::PlacedView;
use crate::error::{Error, Result};
use crate::model::{Model, Vision};

/// The latest embeddings are kept, up to this size. A prompt needs them where the prefix cache has lost its image,
/// has it after another text, or ends a page within it.
const KEPT_BYTES: usize = 256 << 20;

/// What tells a view from all others: a SHA-256.
pub type Key = [u8; 32];

pub struct Encoder {
    /// Of the encoder and the projector.
    executors: [Box<dyn Executor>; 2],
    /// The one that was used last is at the back.
    kept: VecDeque<(Key, Arc<[f32]>)>,
    /// An image's digest, the sizes that it has been through, and its pixels now. Its next tile starts from there.
    resized: Option<(Key, Vec<Size>, RgbImage)>,
    /// The views so far, and the time that the executors took for them.
    pub encoded: u64,
    pub time: Duration,
}

impl Encoder {
    pub fn new(model: &Model, vision: &Vision, deterministic: bool) -> Result<Self> {
        let [encoder, projector] = vision.tower.graphs(deterministic).map(|(graph, limits)| {
            vision
                .backend(model)
                .load(graph.clone())
                .and_then(|it| it.executor(limits))
                .map_err(Error::backend)
        });
        let executors = [encoder?, projector?];
        Ok(Self { executors, kept: VecDeque::new(), resized: None, encoded: 0, time: Duration::ZERO })
    }

    pub fn embeddings(&mut self, tower: &Tower, key: Key, view: &PlacedView) -> Result<Arc<[f32]>> {
        let known = self.kept.iter().position(|kept| kept.0 == key).and_then(|at| self.kept.remove(at));
        let embeddings = known.map_or_else(|| self.encode(tower, view), |(_, embeddings)| Ok(embeddings))?;
        let mut bytes =
            self.kept.iter().map(|kept| size_of_val(&*kept.1)).sum::<usize>() + size_of_val(&*embeddings);
        while let Some((_, oldest)) = self.kept.pop_front_if(|_| bytes > KEPT_BYTES) {
            bytes -= size_of_val(&*oldest);
        }
        self.kept.push_back((key, embeddings.clone()));
        Ok(embeddings)
    }

    fn encode(&mut self, tower: &Tower, PlacedView { image, view, .. }: &PlacedView) -> Result<Arc<[f32]>> {
        let (done, pixels) = match self.resized.take() {
            Some((digest, done, pixels)) if digest == image.digest && view.resizes.starts_with(&done) => {
                (done.len(), pixels)
            }
            _ => (0, image.decode()?),
        };
        let pixels =
            view.resizes[done..].iter().fold(pixels, |pixels, &size| resize(pixels, size, tower.filter()));
        let inputs = tower.encoder_inputs(view, pixels.as_chunks().0, pixels.width() as usize);
        self.resized = Some((image.digest, view.resizes.clone(), pixels));

        let started = Instant::now();
        let embeddings = tower.run(&mut self.executors, view, &inputs).map_err(Error::backend)?.into();
        (self.encoded, self.time) = (self.encoded + 1, self.time + started.elapsed());
        Ok(embeddings)
    }
}

/// As in Pillow and torchvision, the width comes first, and each pass ends in bytes.
fn resize(image: RgbImage, [width, height]: Size, filter: Filter) -> RgbImage {
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
        Filter::Lanczos => FilterType::Lanczos3,
    }));
    let (width, height) = (width as u32, height as u32);
    // A tall strip would first grow to many times its size.
    let is_strip = u64::from(width) * u64::from(image.height()) > crate::model::Image::MAX_PIXELS as u64;
    let between = if is_strip { (image.width(), height) } else { (width, image.height()) };
    [between, (width, height)].into_iter().fold(image, |from, (width, height)| {
        if from.dimensions() == (width, height) {
            return from;
        }
        let mut to = RgbImage::new(width, height);
        let source =
            TypedImageRef::<U8x3>::from_buffer(from.width(), from.height(), &from).expect("it is whole");
        let mut target = TypedImage::<U8x3>::from_buffer(width, height, &mut to).expect("it is whole");
        Resizer::new().resize_typed(&source, &mut target, &options).expect("nothing is cropped");
        to
    })
}
